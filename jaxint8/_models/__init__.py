"""Puts whole models and functions behind one interface, whichever API they are written in."""
