"""The LSTM and the GRU."""
