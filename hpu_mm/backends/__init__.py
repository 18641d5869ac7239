"""The back ends in this package run the model on a device: a Gaudi, the CPU, or a cost model of a card.

Only this package knows how a step is launched, and only this package imports Intel's Gaudi software.
"""
