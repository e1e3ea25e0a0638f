# Four servers that can form replica groups, with the leader tensord-0.tensord:7464. Set the image
# and --peers (the pods' network), and then:
#   kubectl create secret generic tensord-tokens --from-file=tokens
#   kubectl apply -f deploy/statefulset.yaml
apiVersion: v1
kind: Service
metadata: {name: tensord}
spec:
  clusterIP: None
  selector: {app: tensord}
  ports: [{name: rpc, port: 7464}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: tensord}
spec:
  serviceName: tensord
  replicas: 4
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: tensord}
  template:
    metadata:
      labels: {app: tensord}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: tensord
          image: tensord
          args: [--token-file, /etc/tensord/secret/tokens, --peers, 10.244.0.0/16]
          ports: [{name: rpc, containerPort: 7464}]
          readinessProbe:
            exec:
              command: [tensorctl, health, --server, "unix:/run/tensord/socket"]
          volumeMounts:
            - {name: tokens, mountPath: /etc/tensord/secret, readOnly: true}
            - {name: data, mountPath: /var/lib/tensord}
      volumes:
        - name: tokens
          secret: {secretName: tensord-tokens}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
# Collectives use ports that the system picks, without authentication: only the servers may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: tensord}
spec:
  podSelector:
    matchLabels: {app: tensord}
  ingress:
    - ports: [{port: 7464}]
    - from:
        - podSelector:
            matchLabels: {app: tensord}
