"""The memory estimate says whether a model fits a card, and which change of settings would make it fit."""
