"""This module runs each checkpoint's reference for the tests, and loads it only once."""

import json
from functools import cache

from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models import open_family
from hpu_mm.qa.references import reference_class


@cache
def _load(source, settings):
    checkpoint = Checkpoint(source)
    folder = checkpoint.weight_files()[0].parent
    return reference_class(checkpoint, open_family(checkpoint, {}))(folder, json.loads(settings))


def greedy(source, messages, max_tokens, **settings):
    return _load(str(source), json.dumps(settings)).greedy(messages, max_tokens)


def score(source, messages, token_ids, **settings):
    return _load(str(source), json.dumps(settings)).score(messages, token_ids)


def prompt_logits(source, messages):
    return _load(str(source), "{}").score(messages, [], with_prompt=True)


def fresh(source, **settings):
    """Returns a newly loaded reference, which a test may change."""
    return _load.__wrapped__(str(source), json.dumps(settings))
