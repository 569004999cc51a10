"""The metrics, each as its official tool computes it.

pycocoevalcap is imported only where it is used, so that training without validation runs without it.
"""
