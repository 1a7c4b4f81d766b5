"""The softmaxes and cross entropy, from an online maximum and sum of each row."""
