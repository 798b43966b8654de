apiVersion: v2
name: handfast
description: One team's handfast service, the gateway, and a job that prunes old runs
version: 0.3.0
appVersion: "0.3.0"
