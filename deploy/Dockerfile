# A team's service: any project with a pyproject.toml that depends on handfast.
#   pip wheel --no-deps --wheel-dir wheels path/to/handfast    # unless your own package index has it
#   docker build -f path/to/Dockerfile -t legal .
# In handfast's own checkout, it builds the image of the demo and the gateway. Node.js is there for the console.
FROM node:22-bookworm-slim AS node

FROM python:3.13-slim-bookworm AS build
COPY --from=node /usr/local /opt/node
ENV PATH=/opt/venv/bin:$PATH:/opt/node/bin HANDFAST_CONSOLE=required
ARG EXTRAS=""
COPY . /source
RUN <<'END'
set -e
python -m venv /opt/venv
cd /source
if grep -q ' @ git+' pyproject.toml; then
    apt-get update && apt-get install --yes --no-install-recommends git openssh-client
fi
[ ! -d wheels ] || pip install --no-cache-dir wheels/*.whl
if grep -q '^\[build-system\]' pyproject.toml; then
    pip install --no-cache-dir ".${EXTRAS}"
else # It is no package, so only what it needs is installed.
    python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <pyproject.toml | pip install --no-cache-dir --requirement /dev/stdin
fi
mkdir /app
find . -name '.?*' -prune -o -name node_modules -prune -o -name venv -prune \
    -o -path ./handfast -prune -o -path ./build -prune -o -path ./wheels -prune \
    -o -type f -regextype posix-extended ! -name 'handfast-tokens.json*' \
    ! -regex '.*\.(creds|env|jks|key|nk|nkey|p12|pem|pfx|seed|zip)' -exec cp --parents {} /app \;
END

FROM python:3.13-slim-bookworm
COPY --from=build /opt/venv /opt/venv
COPY --from=build /app /app
WORKDIR /app
ENV PATH=/opt/venv/bin:$PATH HANDFAST_LOG_FORMAT=json HANDFAST_HEALTH_HOST=0.0.0.0 HANDFAST_HEALTH_PORT=8081
USER 10001:10001
ENTRYPOINT ["handfast"]
CMD ["serve"]
