apiVersion: v2
name: tidegate
description: Rate limiting and overload protection from one policy
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
