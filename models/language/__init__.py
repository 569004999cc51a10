"""A pretrained sequence-to-sequence model, such as T5, as the captioner. It reads frames, speech or both."""
