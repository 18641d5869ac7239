"""The devices. Only this package knows how a step is launched, and only `hpu` imports Intel's stack."""
