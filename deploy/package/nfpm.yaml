# Read by deploy/build-packages, from the repository's root.
name: stagefs
version: ${VERSION}
version_schema: none
arch: ${GOARCH}
platform: linux
section: admin
priority: optional
maintainer: ${MAINTAINER}
description: |-
  node-local NVMe cache for datasets on a NAS
  Stages versioned datasets onto a compute node's own disk and serves them
  through a read-only FUSE mount, with Slurm hooks and Prometheus metrics.
# Only mounts made without root need fusermount3.
recommends: [fuse3]
umask: 0o022
scripts:
  postinstall: deploy/package/postinstall
  preremove: deploy/package/preremove
  postremove: deploy/package/postremove
contents:
  - {src: "${BUILD}/stagefs", dst: /usr/bin/stagefs, expand: true, file_info: {mode: 0755}}
  - {src: deploy/package/stagefs.toml, dst: /etc/stagefs/stagefs.toml, type: config|noreplace}
  - {src: "systemd/*.service", dst: /lib/systemd/system/, packager: deb}
  - {src: "systemd/*.service", dst: /usr/lib/systemd/system/, packager: rpm}
  - {src: "deploy/slurm/*", dst: /usr/lib/stagefs/slurm/, file_info: {mode: 0755}}
  - {src: deploy/package/prune-updatedb, dst: /usr/lib/stagefs/prune-updatedb, file_info: {mode: 0755}}
  - {src: deploy/selinux/stagefs.cil, dst: /usr/share/selinux/packages/stagefs.cil}
  - {src: deploy/dashboard/stagefs.json, dst: /usr/share/stagefs/grafana/stagefs.json}
  - {src: deploy/prometheus/alerts.yml, dst: /usr/share/stagefs/prometheus/alerts.yml}
  - {src: "docs/*.md", dst: /usr/share/doc/stagefs/}
  - {src: "${BUILD}/stagefs.1.gz", dst: /usr/share/man/man1/stagefs.1.gz, expand: true}
  - {src: "${BUILD}/completion.bash", dst: /usr/share/bash-completion/completions/stagefs, expand: true}
  - {src: "${BUILD}/completion.zsh", dst: /usr/share/zsh/vendor-completions/_stagefs, expand: true, packager: deb}
  - {src: "${BUILD}/completion.zsh", dst: /usr/share/zsh/site-functions/_stagefs, expand: true, packager: rpm}
