"""What is kept so as not to compile again: executables in memory, and compiled models on disk."""
