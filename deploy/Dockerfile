# A team's service: any project with a pyproject.toml that depends on handfast.
#   docker build -f path/to/Dockerfile -t legal .
# In handfast's own checkout, it builds the image of the demo and the gateway. Node.js is there for the console.
FROM node:22-bookworm-slim AS node

FROM python:3.13-slim-bookworm AS build
COPY --from=node /usr/local /opt/node
ENV PATH=/opt/venv/bin:$PATH:/opt/node/bin HANDFAST_CONSOLE=required
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/venv && pip install --no-cache-dir "/source${EXTRAS}" \
    && mkdir /app && cd /source \
    && find . -name '.?*' -prune -o -path ./handfast -prune -o -path ./build -prune -o -name node_modules -prune -o -type f \
       ! \( -name '*.creds' -o -name '*.key' -o -name '*.nk' -o -name '*.pem' -o -name 'handfast-tokens.json*' \) \
       -exec cp --parents {} /app \;

FROM python:3.13-slim-bookworm
COPY --from=build /opt/venv /opt/venv
COPY --from=build /app /app
WORKDIR /app
ENV PATH=/opt/venv/bin:$PATH HANDFAST_LOG_FORMAT=json HANDFAST_HEALTH_HOST=0.0.0.0 HANDFAST_HEALTH_PORT=8081
USER 10001:10001
ENTRYPOINT ["handfast"]
CMD ["serve"]
