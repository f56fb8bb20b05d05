"""Inference of hidden variables on arrays: the EM driver, forward-backward and Viterbi."""
