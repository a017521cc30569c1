# tokenmill's server in a container. See docs/deployment.md. From the repository's root:
#     docker build -f configs/Dockerfile -t tokenmill .
#     docker run -p 127.0.0.1:8000:8000 -e TOKENMILL_API_KEY -v tokenmill:/data tokenmill -m MODEL
FROM python:3.11-slim

COPY pyproject.toml README.md /source/
COPY tokenmill /source/tokenmill
RUN pip install --no-cache-dir "/source[serve]" && rm -r /source

RUN useradd --uid 10001 --home-dir /data tokenmill && install -d -m 700 -o tokenmill /data
USER 10001
# Downloaded models, compiled kernels and batches all lie under the home folder.
ENV HOME=/data
WORKDIR /data
VOLUME /data

EXPOSE 8000
# The first start downloads the model and compiles the kernels.
HEALTHCHECK --start-period=10m CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=10)"]
# On this address the server refuses to start without an API key.
ENTRYPOINT ["tokenmill", "serve", "--host", "0.0.0.0", "--port", "8000"]
