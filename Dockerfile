FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY app app
COPY parsers parsers
RUN python -m venv /opt/thinkgate && /opt/thinkgate/bin/pip install --no-cache-dir -c constraints.txt ".[redis]"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home thinkgate && install -d -o thinkgate /data
COPY --from=build /opt/thinkgate /opt/thinkgate
ENV PATH=/opt/thinkgate/bin:$PATH THINKGATE_HOST=0.0.0.0 XDG_DATA_HOME=/data HF_HOME=/data/huggingface
# With no flag and no variable that names an engine, a config.yaml mounted here is used.
WORKDIR /etc/thinkgate
USER 10001
VOLUME /data
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(p) if (p := os.environ.get('THINKGATE_PORT', '')).isdecimal() else 8080); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# Arguments that begin with a flag go to `serve` too.
ENTRYPOINT ["thinkgate"]
CMD ["serve"]
