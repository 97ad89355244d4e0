# docker compose --file deploy/compose.yaml up --build
name: shohin
services:
  shohin:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        MODEL: ${SHOHIN_MODEL:-}
        QUANTIZE: ${SHOHIN_QUANTIZE:-}
    ports:
      - 127.0.0.1:8080:8080 # without the address, other machines can reach it, whatever the firewall says
    environment:
      SHOHIN_API_KEY: ${SHOHIN_API_KEY:?choose a key for the server}
      SHOHIN_LOG_FORMAT: json
    restart: unless-stopped
    stop_grace_period: 40s # open requests get 25 s to finish
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
