# A server with its model and that model's compiled kernels, so it starts at once and needs no network.
# From the top of a clone: docker build --file deploy/Dockerfile --tag shohin .
ARG BASE=python:3.13-slim

FROM ${BASE} AS installed
# cuda12 or cuda13, for an NVIDIA GPU
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY shohin shohin
RUN python3 -m venv /opt/shohin && /opt/shohin/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
COPY --from=installed /opt/shohin /opt/shohin
RUN useradd --uid 10001 --create-home shohin
USER 10001
WORKDIR /home/shohin

# A short name or a hub id, or nothing for the default model
ARG MODEL=""
ARG QUANTIZE=""
# Kernels belong to an instruction set. These are compiled as well as the builder's best, which must have them.
ARG OTHER_ISAS=""
ENV PATH=/opt/shohin/bin:$PATH \
    HF_HOME=/home/shohin/models \
    SHOHIN_CACHE_DIR=/home/shohin/kernels \
    SHOHIN_MODEL=${MODEL} \
    SHOHIN_QUANTIZE=${QUANTIZE} \
    SHOHIN_HOST=0.0.0.0
RUN for isa in "" ${OTHER_ISAS}; do \
      SHOHIN_CPU_ISA=$isa shohin run --backend cpu --context-length 256 --max-tokens 1 --prompt Hello || exit; \
    done

EXPOSE 8080
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import http.client, os, sys; server = http.client.HTTPConnection('127.0.0.1', int(os.getenv('SHOHIN_PORT') or 8080)); server.request('GET', '/health'); sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["shohin"]
CMD ["serve"]
