"""UEDVC's pretraining: MLM, MVFR and MEFM."""
