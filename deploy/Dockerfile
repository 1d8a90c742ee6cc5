# The server on the cpu plugin. Build it from the repository's root; see docs/deployment.md.
ARG BASE=debian:bookworm-slim

FROM $BASE AS build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/runtime-core && /opt/runtime-core/bin/pip install --no-cache-dir /source /source/plugins/cpu

FROM $BASE
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl python3 tini \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home runtime-core && install --directory --owner runtime-core /cache
COPY --from=build /opt/runtime-core /opt/runtime-core
ENV PATH=/opt/runtime-core/bin:$PATH HF_HOME=/cache/huggingface RUNTIME_CORE_CACHE_DIR=/cache/compiled
ENV LLAMA_ARG_HOST=0.0.0.0 LLAMA_ARG_PORT=8080
USER 10001
VOLUME /cache
EXPOSE 8080
HEALTHCHECK --start-period=1h CMD curl -fsS -m 5 --noproxy "*" "http://127.0.0.1:$LLAMA_ARG_PORT/health" || exit 1
# As process 1, the server would ignore SIGTERM until its model has loaded.
ENTRYPOINT ["tini", "--", "runtime-core", "serve", "--llama-variables"]
