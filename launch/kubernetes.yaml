# Two pods of four ranks each, with no operator. The image is that of docker/Dockerfile.
#
#     kubectl create secret generic distops-digits --from-literal=token="$(openssl rand -hex 32)"
#     kubectl apply -f launch/kubernetes.yaml
#
# This template has not been run on a cluster.
apiVersion: v1
kind: Service
metadata:
  name: distops-digits
spec:
  clusterIP: None  # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: distops-digits
---
apiVersion: batch/v1
kind: Job
metadata:
  name: distops-digits
spec:
  completionMode: Indexed
  completions: 2  # as --nnodes
  parallelism: 2
  backoffLimit: 0  # a pod that starts anew cannot join the others; use --restarts
  template:
    spec:
      subdomain: distops-digits
      restartPolicy: Never
      containers:
        - name: node
          image: registry.example.com/distops:latest
          command: [distops, run]
          args:
            - -n=4
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=distops-digits-0.distops-digits
            - launch/train_digits.py
          env:
            - name: DISTOPS_TOKEN
              valueFrom:
                secretKeyRef: {name: distops-digits, key: token}
          resources:
            limits:
              cpu: 4
              memory: 4Gi
