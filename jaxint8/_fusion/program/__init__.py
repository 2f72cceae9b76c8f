"""The rule that reads products, convolutions and the work between them as one program."""
