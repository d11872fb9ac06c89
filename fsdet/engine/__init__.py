"""Training, evaluation and job execution, for any detector."""
