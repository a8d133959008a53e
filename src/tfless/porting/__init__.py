"""Weights between TensorFlow and PyTorch or Flax. See docs/porting.md.

file ──inventory──▶ weights ──renaming, sources──▶ source layers ─┐
                                                                  ├─matching, rules──▶ plan ──▶ transfer
model ──targets──▶ layers to fill ────────────────────────────────┘
"""

from tfless.porting.layers import Target
from tfless.porting.report import Pairing, PortError, Report
from tfless.porting.rules import add_rule
from tfless.porting.values import Misfit, Value, concatenate

__all__ = ["Misfit", "Pairing", "PortError", "Report", "Target", "Value", "add_rule", "concatenate"]
