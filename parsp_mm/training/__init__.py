"""Sessions, our loop, and the `Learner`."""
