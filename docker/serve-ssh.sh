#!/bin/sh
# Lets mpiexec start ranks in this container, with no root. The job's hosts share ~/.ssh as a volume,
# and the keys that this makes there admit them and nobody else.
set -eu
cd "$HOME/.ssh"
port=2222

rm -f host_key host_key.pub id_ed25519 id_ed25519.pub
ssh-keygen -q -t ed25519 -N '' -f host_key
ssh-keygen -q -t ed25519 -N '' -f id_ed25519
cp id_ed25519.pub authorized_keys
echo "job $(cat host_key.pub)" >known_hosts
printf '%s\n' "Port $port" 'HostKeyAlias job' 'BatchMode yes' >config

exec /usr/sbin/sshd -D -e -f /dev/null -p "$port" -h "$PWD/host_key" \
    -o PidFile=none -o AuthenticationMethods=publickey -o LogLevel=ERROR
