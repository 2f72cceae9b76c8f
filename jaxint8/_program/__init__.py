"""The typed program beneath dense and convolutional layers, and how it is prepared to run."""
