"""The pipelines of torchvision, timm, albumentations and MONAI, and how they are cut. It imports none of these."""
