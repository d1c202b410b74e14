"""PyTorch implementations of checkrail's models, which load its checkpoints.

They follow the published descriptions, and share only the parameter names with checkrail. The reference tests compare
losses and gradients with them, and the benchmarks time them.

Shape letters: B batch, C channels, H height, W width, A anchors, R RoIs, K classes including the background,
G ground-truth boxes, D detections. Boxes are `(x1, y1, x2, y2)` in pixels.
"""
