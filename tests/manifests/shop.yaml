# Objects of the shapes that trouble a drift detector: zero values, lists with keys, atomic lists and exclusive fields.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
  labels: {tier: web}
spec:
  replicas: 0
  paused: false
  strategy: {type: RollingUpdate}
  selector: {matchLabels: {app: shop}}
  template:
    metadata:
      labels: {app: shop, track: ""}
      annotations: {example.com/scrape: "true"}
    spec:
      serviceAccountName: shop
      automountServiceAccountToken: false
      securityContext: {runAsUser: 0}
      tolerations: [{key: dedicated, operator: Equal, value: shop, effect: NoSchedule}]
      nodeSelector: {disk: fast}
      initContainers: [{name: prepare, image: tools, command: [prepare, --all]}]
      containers:
        - name: main
          image: shop
          args: []
          ports: [{name: dns, containerPort: 53}, {name: dns-udp, containerPort: 53, protocol: UDP}]
          env:
            - {name: EMPTY, value: ""}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources: {limits: {cpu: 1000m}, requests: {memory: 1024Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          readinessProbe: {httpGet: {port: 80, path: /ready}, initialDelaySeconds: 0}
          volumeMounts: [{name: scratch, mountPath: /tmp, readOnly: false}]
      volumes: [{name: scratch, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  type: NodePort
  selector: {app: shop}
  publishNotReadyAddresses: false
  ports: [{name: dns, port: 53, targetPort: dns}, {name: dns-udp, port: 53, protocol: UDP}]
---
apiVersion: v1
kind: Service
metadata: {name: single}
spec: {ports: [{port: 80}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deny-all}
spec: {podSelector: {}, policyTypes: [Ingress], ingress: []}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: nothing}
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: readers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nothing}
subjects: [{kind: ServiceAccount, name: shop}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {empty: "", "app.conf": "a = 1"}
binaryData: {blob: AAEC}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
data: {user: c2hvcA==, empty: ""}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: 0 0 1 1 *
  suspend: false
  successfulJobsHistoryLimit: 0
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec: {restartPolicy: Never, serviceAccountName: shop, containers: [{name: main, image: tools}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shop}
spec: {maxUnavailable: 0, selector: {}}
