# Match the image to the host's driver: see Intel's support matrix.
ARG BASE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest
FROM ${BASE}

# Many PDFs do not embed their fonts, and a page whose letters cannot be drawn is refused.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-noto-cjk fonts-liberation \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/hpu-mm
COPY pyproject.toml setup.py README.md LICENSE ./
COPY hpu_mm hpu_mm
# The constraints make the build fail, rather than replace Intel's torch. transformers is the tested release.
RUN pip list --format=freeze | grep -iE '^(torch|habana)' > /tmp/keep.txt \
    && echo 'transformers==5.27.*' >> /tmp/keep.txt \
    && pip install --no-cache-dir --constraint /tmp/keep.txt .

EXPOSE 8000
ENTRYPOINT ["hpu-mm"]
CMD ["--help"]
