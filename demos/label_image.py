"""Says what is in a picture, with transformers' ViT unchanged, on any GPU: python demos/label_image.py [PICTURE]

It needs torch, transformers and Pillow, and scikit-learn for the picture that it takes by default.
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import ViTForImageClassification

if len(sys.argv) > 1:
    picture = ImageOps.exif_transpose(Image.open(sys.argv[1]))
else:
    from sklearn.datasets import load_sample_image

    picture = Image.fromarray(load_sample_image("flower.jpg"))
resized = picture.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
pixels = torch.tensor(np.asarray(resized)).permute(2, 0, 1)[None] / 127.5 - 1

model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
fast = torch.compile(model, backend="gpuffn")
with torch.no_grad():
    best = fast(pixels).logits[0].softmax(-1).topk(3)
for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
    print(f"{probability:6.1%}  {model.config.id2label[index]}")
