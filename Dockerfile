# Match the image to the host's driver: see Intel's support matrix.
ARG BASE=vault.habana.ai/gaudi-docker/1.21.0/ubuntu24.04/habanalabs/pytorch-installer-2.6.0:latest
FROM ${BASE}

WORKDIR /opt/hpu-mm
COPY pyproject.toml setup.py README.md LICENSE ./
COPY hpu_mm hpu_mm
# The constraint makes the build fail, rather than replace Intel's torch.
RUN pip list --format=freeze | grep '^torch==' > /tmp/keep.txt \
    && pip install --no-cache-dir --constraint /tmp/keep.txt .

EXPOSE 8000
ENTRYPOINT ["hpu-mm"]
CMD ["--help"]
