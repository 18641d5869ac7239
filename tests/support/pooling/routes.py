"""These helpers call the routes of embedders and rerankers, and check their replies."""

import re

import numpy as np

from tests.support import chats
from tests.support.pooling import reference as reference
from tests.support.serving import as_json


def answered(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def assert_close(ours, theirs, tolerance=reference.TOLERANCE):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def chat(*parts):
    return as_json([chats.user(*parts)])


def assert_refused(client, refusals):
    for path, body, words in refusals:
        reply = client.post(path, json=body)
        assert reply.status_code == 400, (words, reply.text[:300])
        assert re.search(words, reply.json()["error"]["message"]), reply.text
