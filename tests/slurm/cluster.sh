#!/bin/bash
# Runs a command beside a real Slurm of two nodes, in a temporary folder and a private network
# namespace. It needs root and Debian 12's apt, and installs nothing:
#
#     tests/slurm/cluster.sh srun -N 2 hostname
set -eu

if [ -z "${DISTOPS_TEST_SLURM:-}" ]; then
    if [ "$(id -u)" != 0 ]; then echo "$0 needs root, for a network namespace" >&2; exit 1; fi
    # Short, since it replaces a path inside a library.
    folder=$(mktemp -d /tmp/slurm.XXXXXX)
    trap 'rm -rf "$folder"' EXIT
    (
        cd "$folder"
        apt-get -qq -o APT::Sandbox::User=root download libhwloc15 liblua5.1-0 libmunge2 munge \
            libpmi2-0 libpmix2 libevent-core-2.1-7 libevent-pthreads-2.1-7 \
            slurm-wlm-basic-plugins slurm-client slurmctld slurmd
        for package in *.deb; do dpkg -x "$package" .; done
    )
    DISTOPS_TEST_SLURM=$folder unshare --net "$0" "$@"
    exit
fi

folder=$DISTOPS_TEST_SLURM
lib=$(echo "$folder"/usr/lib/*-linux-gnu)
# The pmix plugin names its library's folder, so this copy is told another. Debian's PMIx must stay
# off LD_LIBRARY_PATH, where it breaks Open MPI's wheel.
rm "$lib"/libpmix.so*
ln -s "$lib/pmix2/lib" "$folder/pmix"
ln -s libpmix.so.2 "$folder/pmix/libpmix.so"
python3 - "$lib/slurm-wlm/mpi_pmix_v4.so" "${lib#"$folder"}/pmix2/lib" "$folder/pmix" <<'END'
import pathlib, sys
plugin, old, new = pathlib.Path(sys.argv[1]), *map(str.encode, sys.argv[2:])
plugin.write_bytes(plugin.read_bytes().replace(old, new.ljust(len(old), b"\0")))
END

ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo finds nothing while 127.0.0.1 is the only address
ip link add v0 type veth peer name v1  # Open MPI will not use loopback
ip address add 192.0.2.1/24 dev v0
ip link set v0 up
ip link set v1 up

export PATH=$PATH:$folder/usr/bin LD_LIBRARY_PATH=$lib:$lib/slurm-wlm SLURM_CONF=$folder/slurm.conf
mkdir "$folder/state" "$folder/spool.n1" "$folder/spool.n2"
(umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")
# Each node is a host of its own to distops, and has a GPU of its own.
cat >"$folder/prolog" <<'END'
#!/bin/sh
echo "export DISTOPS_HOST_ID=$SLURMD_NODENAME"
echo "export CUDA_VISIBLE_DEVICES=${SLURMD_NODENAME#n}"
END
chmod +x "$folder/prolog"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.sock
PluginDir=$lib/slurm-wlm
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool.%n
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/controller.log
SlurmdLogFile=$folder/%n.log
TmpFS=$folder/spool.%n
MailProg=/bin/true
TaskProlog=$folder/prolog
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
PartitionName=all Nodes=ALL Default=YES State=UP
NodeName=n1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001 CPUs=8
NodeName=n2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17002 CPUs=8
END

daemons=()
trap 'scancel --user=root || true; sleep 1; kill "${daemons[@]}"; wait' EXIT
"$folder/usr/sbin/munged" -F -f --socket "$folder/munge.sock" --key-file "$folder/munge.key" \
    --pid-file "$folder/munge.pid" --seed-file "$folder/seed" 2>"$folder/munge.log" &
daemons+=($!)
sleep 0.5
"$folder/usr/sbin/slurmctld-wlm" -D -c 2>/dev/null &
daemons+=($!)
for node in n1 n2; do
    "$folder/usr/sbin/slurmd-wlm" -D -N $node -d "$folder/usr/sbin/slurmstepd-wlm" 2>/dev/null &
    daemons+=($!)
done
for _ in $(seq 40); do
    if [ "$(timeout 3 sinfo -h -t idle -o %D 2>/dev/null)" = 2 ]; then "$@"; exit; fi
    sleep 0.5
done
echo "Slurm did not start:" >&2
tail "$folder"/*.log >&2
exit 1
