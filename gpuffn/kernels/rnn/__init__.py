"""Recurrent layers. RNN, LSTM and GRU differ only in the last lines of their shaders."""
