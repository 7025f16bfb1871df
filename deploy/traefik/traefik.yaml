# Traefik on port 8000. The routes are in routes.yaml.
#
#   traefik --configFile traefik.yaml
entryPoints:
  web:
    address: ":8000"
providers:
  file:
    filename: routes.yaml
global:
  checkNewVersion: false
