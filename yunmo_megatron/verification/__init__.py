"""`yunmo verify`: run a job and the plain model from the same weights and batches, and compare what they compute."""
