"""Gives any model an MTP head, distilled from the model itself. The names below are public."""

from jaxinfer.checkpoint.mtp_heads import load_head, save_head
from jaxinfer.training.distillation import train_head
from jaxinfer.training.new_head import attach_head
from jaxinfer.training.unrolled import head_logits

__all__ = ["attach_head", "head_logits", "load_head", "save_head", "train_head"]
