package testpool

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"testing"
)

// givenPorts has each port that a node has been given. It looks free until that node starts, and while it restarts.
var givenPorts sync.Map

// freePortPair returns a loopback address whose port and the next are free. They lie
// below the ports that the kernel hands out, so that no connection takes one meanwhile.
func freePortPair(t testing.TB) netip.AddrPort {
	t.Helper()
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	for range 100 {
		port := 12000 + 2*rand.N[uint16](10000)
		if _, given := givenPorts.LoadOrStore(port, true); given {
			continue
		}
		gossip := netip.AddrPortFrom(loopback, port)
		if isFree(gossip) && isFree(netip.AddrPortFrom(loopback, port+1)) {
			return gossip
		}
	}
	t.Fatal("found no two free ports on loopback")
	return netip.AddrPort{}
}

func isFree(address netip.AddrPort) bool {
	stream, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return false
	}
	defer stream.Close()
	packets, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(address))
	if err != nil {
		return false
	}
	defer packets.Close()
	return true
}
