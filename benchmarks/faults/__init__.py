"""The fault campaign: random jobs with a failure in each."""
