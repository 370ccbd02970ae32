"""Symbol detectors: BCJR, Viterbi, FNM, ISI cancellation and the slicer; and their lock detector."""
