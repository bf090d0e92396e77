FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package commitpost-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/commitpost /usr/local/bin/
USER 65534:65534
# Mount the config at /etc/commitpost/commitpost.toml.
WORKDIR /etc/commitpost
ENTRYPOINT ["commitpost"]
CMD ["run"]
