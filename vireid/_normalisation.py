"""ImageNet's channel statistics, by which every model's input is normalised."""

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
