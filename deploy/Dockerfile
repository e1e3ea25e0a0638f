# From the repository's root:
#   docker build -f deploy/Dockerfile -t tensord .
#   docker run --stop-timeout 30 -p 7464:7464 \
#       -v tensord:/var/lib/tensord -v "$PWD/tokens:/etc/tensord/tokens:ro" tensord
FROM debian:12-slim AS build
WORKDIR /source
COPY deploy/install-packages deploy/packages.txt deploy/
RUN deploy/install-packages build package
COPY . .
RUN cmake -B build -G Ninja && cmake --build build --target package

FROM debian:12-slim
COPY --from=build /source/build/tensord_*.deb /tmp/
RUN useradd --system --uid 10001 --user-group --home-dir /var/lib/tensord tensord \
    && apt-get update \
    && apt-get install -y --no-install-recommends /tmp/tensord_*.deb \
    && rm -rf /tmp/tensord_*.deb /var/lib/apt/lists/* \
    && install -d -o tensord -g tensord -m 0700 /var/lib/tensord /run/tensord
USER 10001
VOLUME /var/lib/tensord
EXPOSE 7464
# The Unix socket is for the probe, which then needs no certificate.
HEALTHCHECK CMD ["tensorctl", "health", "--server", "unix:/run/tensord/socket"]
ENTRYPOINT ["tensord", "--listen", "0.0.0.0:7464", "--listen", "unix:/run/tensord/socket", \
            "--data-dir", "/var/lib/tensord"]
CMD ["--token-file", "/etc/tensord/tokens"]
