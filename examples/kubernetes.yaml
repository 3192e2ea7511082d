# Two nodes as an indexed Job. Replace the image with one that holds your script and ddplaunch.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: your-training-image
          command: [ddplaunch, --max-restarts, "3", train.py]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_MASTER_ADDR, value: train-0.train}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
