"""The multilayer perceptron of the LRE equalizer."""
