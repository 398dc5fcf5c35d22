"""What the tests need from outside the repository, and what may be missing."""
