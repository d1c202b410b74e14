"""Four trainers' detectors in TensorFlow and Keras, with their real variable names and random weights.

Each takes one `[1, H, W, 3]` RGB image of values from 0 to 255, and returns its `Candidates` before NMS.
"""
