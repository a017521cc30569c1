# kubectl apply -f configs/kuberay.yaml, with KubeRay 1.5.1 or later. See docs/clusters.md.
# The image needs bash, wget, Python 3.11 or later, and from this repository's root:
#     pip install . "ray[default]==2.61.0"
# Object storage credentials come from the secret. If the job is retried, it resumes from its output.
# For GPUs, put the extra `cuda` in the image, add --device cuda to the entrypoint, and use the
# second `limits` below. The head needs no GPU.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tokenmill-embed
spec:
  entrypoint: >-
    tokenmill embed s3://my-bucket/corpus -o s3://my-bucket/vectors
    -m sentence-transformers/all-MiniLM-L6-v2 --address auto
  backoffLimit: 5  # each retry gets a new cluster
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # as in the image
    # The operator makes a token for every pod. Ray 2.61 does not start without one.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the driver runs here, and no worker
      template:
        spec:
          containers:
            - name: head
              image: my-registry/tokenmill:0.1.0
              envFrom: [{secretRef: {name: object-storage}}]
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 8
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/tokenmill:0.1.0
                envFrom: [{secretRef: {name: object-storage}}]
                resources:
                  limits: {cpu: "16", memory: 16Gi}
                  # limits: {cpu: "16", memory: 32Gi, nvidia.com/gpu: 1}
