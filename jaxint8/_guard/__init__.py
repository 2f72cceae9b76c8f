"""The accuracy guard: measures a whole model, and searches for schemes that meet its limit."""
