"""What fits, and where, from a model's header."""

from eke.plan.devices.device import Device, Rig
from eke.plan.devices.survey import survey
from eke.plan.result import Plan
from eke.plan.run import plan

__all__ = ["Device", "Plan", "Rig", "plan", "survey"]
