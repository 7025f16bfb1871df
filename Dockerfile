FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p tidegate-cli && mkdir /state

FROM debian:trixie-slim
# For a Redis, backend or JWKS behind TLS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/tidegate /usr/local/bin/
COPY --from=build --chown=65532:65532 /state /var/lib/tidegate
ENV XDG_STATE_HOME=/var/lib
USER 65532:65532
EXPOSE 8080 8080/udp 8081 8082 8083
ENTRYPOINT ["tidegate"]
# Off loopback it will not start without TIDEGATE_TOKEN.
CMD ["serve", "/etc/tidegate/policy.yaml", "--listen=[::]:8080", "--grpc=[::]:8081", "--spoe=[::]:8083", "--admin=[::]:8082"]
