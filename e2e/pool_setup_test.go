package e2e

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
	"stagefs/internal/testkit/testpool"
	"stagefs/internal/testkit/testtree"
)

// ownLoopbackHost returns an address of 127.0.0.0/8 that no other test has, so that any port on it is free.
func ownLoopbackHost() string {
	return fmt.Sprintf("127.%d.%d.%d", 1+rand.N(250), rand.N(250), 1+rand.N(250))
}

func poolSection(key, host, seedHost string) string {
	return fmt.Sprintf("[pool]\nkey = %q\nlisten = \"%s:7946\"\nseeds = [\"%s:7946\"]\n", key, host, seedHost)
}

func startPoolMember(t *testing.T, key, host, seedHost string) *harness.Daemon {
	t.Helper()
	testenv.NeedRoot(t)
	return harness.Start(t, harness.Options{Config: poolSection(key, host, seedHost)})
}

func poolStatusOf(t *testing.T, d *harness.Daemon) api.PoolStatus {
	t.Helper()
	return harness.JSON[api.PoolStatus](t, d.Run("pool", "status", "--json"))
}

func awaitAliveMembers(t *testing.T, want int, daemons ...*harness.Daemon) {
	t.Helper()
	for _, d := range daemons {
		harness.Eventually(t, fmt.Sprint(want, " members alive"), func() bool { return poolStatusOf(t, d).States[api.MemberAlive] == want })
	}
}

func wantPrinted(t *testing.T, r harness.Result, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(strings.Join(strings.Fields(r.Stdout), " "), phrase) {
			t.Errorf("no %q in %s", phrase, r)
		}
	}
}

// internetSockets counts a process's TCP and UDP sockets.
func internetSockets(t *testing.T, pid int) (count int) {
	t.Helper()
	var inodes []string
	for _, table := range []string{"tcp", "tcp6", "udp", "udp6"} {
		content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table)) // a kernel may lack IPv6
		for line := range strings.Lines(string(content)) {
			inodes = append(inodes, "socket:["+strings.Fields(line)[9]+"]")
		}
	}
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	succeed(t, err)
	for _, fd := range descriptors {
		if target, _ := os.Readlink(fd); slices.Contains(inodes, target) {
			count++
		}
	}
	return count
}

func TestPoolSetupNothingListensByDefault(t *testing.T) {
	t.Parallel()
	d := startNode(t, "")
	wantSame(t, "TCP and UDP sockets", internetSockets(t, d.ServingPID()), 0)
	d.Run("pool", "status").Want(t, 2, "has no pool", "stagefs pool keygen")
	wantSame(t, "series of the pool", len(d.Metrics().Select("stagefs_pool_members")), 0)
}

func TestPoolSetupRefusesBadSettings(t *testing.T) {
	t.Parallel()
	testenv.NeedRoot(t)
	key, host, dir := testpool.NewKey(t), ownLoopbackHost(), testenv.TempDir(t)
	harness.Run(t, harness.Command{Args: []string{"pool", "keygen", key}}).Want(t, 2, "it exists")
	daemon := func(flags ...string) harness.Result {
		return harness.Run(t, harness.Command{Args: append([]string{
			"daemon", "--root", dir + "/nas", "--mount", dir + "/mnt", "--cache-dir", dir + "/cache", "--socket", dir + "/socket",
			"--pool-key", key, "--pool-listen", host + ":7946",
		}, flags...)})
	}
	daemon("--check-config").Want(t, 0)
	for _, port := range []string{":7946", ":7947"} {
		taken, err := net.Listen("tcp", host+port)
		succeed(t, err)
		daemon().Want(t, 2, "address already in use", "ports 7946 and 7947")
		succeed(t, taken.Close())
	}
	succeed(t, os.Chmod(key, 0o640))
	daemon("--check-config").Want(t, 2, "chmod 600")
	daemon().Want(t, 2, "chmod 600")
}

func TestPoolSetupNeedsRoot(t *testing.T) {
	t.Parallel()
	user, host := newResearcher(startNode(t, "")).withoutDaemon(), ownLoopbackHost()
	script := `stagefs pool keygen key
stagefs daemon --root "$PWD/nas" --mount mnt --cache-dir cache --socket socket --pool-key key --pool-listen "$0" &
until stagefs status --socket socket >/dev/null 2>&1; do kill -0 $!; sleep 0.1; done
stagefs pool status --socket socket || echo "exit $?"
kill $!
wait`
	result := harness.Run(t, user.command("sh", "-ec", script, host+":7946"))
	wantPrinted(t, result.Want(t, 0, "this node is not in its pool"), "only a daemon that root runs", "exit 1")
}

func TestPoolSetupAdmitsOnlyItsKey(t *testing.T) {
	t.Parallel()
	key, seed := testpool.NewKey(t), ownLoopbackHost()
	a, b := startPoolMember(t, key, seed, seed), startPoolMember(t, key, ownLoopbackHost(), seed)
	stranger := startPoolMember(t, testpool.NewKey(t), ownLoopbackHost(), seed)
	harness.Eventually(t, "the stranger's seed error", func() bool { return poolStatusOf(t, stranger).SeedError != "" })
	awaitAliveMembers(t, 2, a, b)
	wantSame(t, "members that the seed knows", len(poolStatusOf(t, a).Members), 2)
	wantSame(t, "members that the stranger knows", len(poolStatusOf(t, stranger).Members), 1)
	wantSame(t, "the metric", a.Metric("stagefs_pool_members", "state=alive"), 2)
	wantSame(t, "it listens", internetSockets(t, a.ServingPID()) >= 3, true)

	wantPrinted(t, a.Run("pool", "status").Want(t, 0), "members 2 alive", seed+":7946 alive (this node)")
	wantPrinted(t, a.Run("status"), "pool 2 alive")
	wantPrinted(t, stranger.Run("pool", "status"), "the same key")
	wantPrinted(t, stranger.Run("doctor", "--config", stranger.ConfigPath()), "warn pool no seed answers", "ok key")

	b.Stop()
	harness.Eventually(t, "b to have left", func() bool { return poolStatusOf(t, a).States[api.MemberLeft] == 1 })
}

func TestPoolSetupChangesItsKeyByReloads(t *testing.T) {
	t.Parallel()
	p := testpool.Start(t, testpool.Options{Nodes: 2})
	a, b := p.Nodes[0], p.Nodes[1]
	lines := func() []string {
		content, err := os.ReadFile(p.KeyFile)
		succeed(t, err)
		return strings.Split(strings.TrimSpace(string(content)), "\n")
	}
	oldFile := filepath.Join(testenv.TempDir(t), "old.key")
	writeKeys := func(path string, keys ...string) {
		succeed(t, os.WriteFile(path, []byte("stagefs pool key 1\n"+strings.Join(keys, "\n")), 0o600))
	}
	reloads, datasets := 0, 0
	// The nodes must share after each reload, also while only one of them has the new file.
	reloadInTurn := func(keys int) {
		reloads++
		for _, n := range p.Nodes {
			succeed(t, n.Signal(syscall.SIGHUP))
			awaitLogLine(t, n.Daemon, "reloaded the configuration", reloads)
			wantSame(t, "keys", poolStatusOf(t, n.Daemon).Keys, keys)
			datasets++
			dataset := fmt.Sprint("set", datasets)
			succeed(t, testtree.Flat{Files: 4, Size: 64 << 10, Seed: uint64(datasets)}.Write(p.Source(dataset)))
			a.Stage(dataset + "@v1")
			b.Stage(dataset + "@v1")
			wantSame(t, "bytes of "+dataset+" from the peer", b.Status(dataset+"@v1").PeerBytes, 4*64<<10)
		}
	}
	harness.Run(t, harness.Command{Args: []string{"pool", "keygen", "--add", p.KeyFile}}).Want(t, 0)
	all := lines()
	oldKey, newKey := all[len(all)-2], all[len(all)-1]
	reloadInTurn(2)
	writeKeys(p.KeyFile, newKey, oldKey)
	reloadInTurn(2)
	writeKeys(p.KeyFile, newKey)
	reloadInTurn(1)

	writeKeys(oldFile, oldKey)
	late := p.Add(testpool.NodeOptions{KeyFile: oldFile})
	harness.Eventually(t, "the old key to be refused", func() bool { return poolStatusOf(t, late.Daemon).SeedError != "" })
	awaitAliveMembers(t, 3, p.Add(testpool.NodeOptions{}).Daemon, a.Daemon, b.Daemon)

	writeKeys(p.KeyFile, "damaged")
	succeed(t, a.Signal(syscall.SIGHUP))
	awaitLogLine(t, a.Daemon, "the old one stays in force", 1)
	wantSame(t, "members after a bad reload", poolStatusOf(t, a.Daemon).States[api.MemberAlive], 3)
}

func TestPoolSetupSurvivesTakeovers(t *testing.T) {
	t.Parallel()
	key, seed := testpool.NewKey(t), ownLoopbackHost()
	a, b := startPoolMember(t, key, seed, seed), startPoolMember(t, key, ownLoopbackHost(), seed)
	awaitAliveMembers(t, 2, a, b)
	for _, signal := range []syscall.Signal{syscall.SIGUSR2, syscall.SIGKILL} {
		b.Replace(signal)
		awaitAliveMembers(t, 2, b, a)
	}

	moved := ownLoopbackHost()
	taken, err := net.Listen("tcp", moved+":7946")
	succeed(t, err)
	defer taken.Close()
	b.Reload(poolSection(key, moved, seed) + "trust = \"published\"\nbwlimit = \"5MB/s\"\n")
	awaitLogLine(t, b, "change only with a restart", 1)
	harness.Eventually(t, "the new settings", func() bool {
		status := poolStatusOf(t, b)
		return status.TrustsOnlyPublished() && status.BytesPerSecond == 5e6
	})
	b.Replace(syscall.SIGUSR2)
	wantPrinted(t, b.Run("pool", "status").Want(t, 1), "address already in use", "keeps trying")
	succeed(t, taken.Close())
	awaitAliveMembers(t, 2, b, a)
	b.Run("pool", "status").Want(t, 0)

	succeed(t, os.Remove(key))
	b.Replace(syscall.SIGKILL)
	wantPrinted(t, b.Run("pool", "status").Want(t, 1), "does not exist")
	_, err = os.ReadDir(b.Mount)
	succeed(t, err)
}

func TestPoolSetupCountsAPeersBytesAsMisses(t *testing.T) {
	t.Parallel()
	const size = 256 << 10
	p := testpool.Start(t, testpool.Options{Nodes: 2, Config: plainConfig + "hot_bytes = \"1MiB\"\n"})
	holder, reader, files := p.Nodes[0], p.Nodes[1], testtree.Flat{Files: 20, Size: size}
	succeed(t, files.Write(p.Source("set")))
	holder.Stage("set@v1")

	succeed(t, files.CheckFile(reader.Path("set/v1"), 0))
	status := reader.Status("set@v1")
	wantSame(t, "peer_bytes", status.PeerBytes, size)
	wantSame(t, "the read was a miss", status.Traffic.MissBytes > 0, true)
	wantSame(t, "bytes received", reader.Metric("stagefs_pool_received_bytes_total"), size)
	sent := func() float64 { return holder.Metric("stagefs_pool_sent_bytes_total") }
	harness.Eventually(t, "the holder to count what it has sent", func() bool { return sent() > 0 })
	wantSame(t, "bytes sent", sent(), size)

	for i := 1; i < 6; i++ {
		succeed(t, files.CheckFile(reader.Path("set/v1"), i))
	}
	reader.WaitState("set@v1", api.Ready) // it has become hot by its bytes
	wantSame(t, "bytes from the NAS", reader.Metric("stagefs_source_bytes_total"), 0)

	plan := reader.Run("plan", "set@v1", "--gpus", "8", "--nodes", "2", "--samples-per-sec", "100", "--duration", patience.String())
	wantPrinted(t, plan.Want(t, 0), "this node is in one of 2 members", "5.2 MB and 20 opens for all nodes together")
	t.Log(plan.Stdout)
}
